"""Conversations to tokens, and tokens to events. Nothing here knows an API.

prepare       a `conversation` or plain prompts -> a Generation, for the served `model`
template      a conversation -> the prompt's text, by running `template_files`. It probes them
              with `shapes` to choose `repairs`, and may use `quoting`
vocabulary    text <-> token ids
answer        the cluster's tokens -> events, cut by `stops`
formats/      a file for each way in which models write reasoning and tool calls
grammar       an output format and tools -> one grammar, written with `lark`, `json_schema` and
              `custom_grammar`, and compiled by `grammar_check` before any worker sees it
"""
