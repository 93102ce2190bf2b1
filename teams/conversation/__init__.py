"""A team whose runs are committed to a store, and replayed from it."""
