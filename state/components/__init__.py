"""Component configs: an object written as the arguments that build it."""
