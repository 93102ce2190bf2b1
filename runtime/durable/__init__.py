"""The engine of durable actors, which every runtime shares. Only the way that mail travels is their own."""
