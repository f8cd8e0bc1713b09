"""Stored responses, and background responses that outlive their frontend.

log         the stored format
keeper      which responses this frontend holds or follows, and when it takes one over. Pure
run         one frontend's time as a response's holder: tokens in, lines out. Pure
transcript  a log's lines as the events of the Responses API
shelf       reads, saves and deletes whole responses
background  wires keeper and runs to the table, the cluster and the clock
"""
