"""The kinds of team. Each is a policy that picks speakers."""
