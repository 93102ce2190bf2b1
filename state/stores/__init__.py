"""The databases that hold journals and actors."""
