"""Answers that are more than plain text: structured output, tool calls and reasoning.

markup   how a model marks reasoning and calls in its text
formats  a request's schema, regex or choices -> one rule
tools    which tools an answer may call, and how a template is shown them
grammar  the rule and the tools -> one llguidance grammar
trial    compiles that grammar in a child process, before any worker sees it
reader   the answer's text -> reasoning, content and calls
"""
