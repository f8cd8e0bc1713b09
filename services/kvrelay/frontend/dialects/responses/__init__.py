"""OpenAI's Responses API. Its routes are in `http.responses`, since they need what is stored.

body     a request's fields, and the Generation that they ask for
items    the input's items, their ids, and the conversation that they tell
tools    function, custom and namespace tools
encoder  the output's items, and their events
"""
