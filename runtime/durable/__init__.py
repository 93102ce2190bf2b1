"""The engine under durable actors and hosted conversations: addresses, each with a lease, an inbox and a log.

Read `_storage.py` for the nouns, `_driver.py` for what holding an address means, and then `_actors.py`.
"""
