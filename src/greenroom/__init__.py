"""An actor runtime for teams of language-model agents."""
