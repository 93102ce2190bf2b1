"""The runtime for actors in one process: mailboxes, their scheduling, and each actor's life."""
