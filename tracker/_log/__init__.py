"""The event log: its writer, its readers and the rules that resolve rewinds."""
