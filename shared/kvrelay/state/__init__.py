"""What the services share through Redis. Internal.

store            the connection, workers' addresses, and request records
space            how Redis's memory is shared
records          the form of a request's record
sessions         sessions, and the queue of each one's pieces
responses        the rules for stored responses and their leases
response_tables  those rules in Redis, or in the one frontend
pools            the pools' desired sizes, and orders to change them
"""
