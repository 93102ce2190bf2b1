"""The append-only journal of a conversation: its format, its reader and its writer."""
