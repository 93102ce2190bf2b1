"""What the clients of model servers share, whatever their API."""
