"""What an executor's author declares, and which contract covers which operator."""
