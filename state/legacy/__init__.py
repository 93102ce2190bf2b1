"""What earlier releases stored, behind the interfaces of today's format."""
