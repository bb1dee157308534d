"""Real servers and processes that tests share."""
