"""The process beside each rank that notices a hang, and keeps what a dying rank has printed.

A thread could do neither while its rank holds the GIL or is stopped. Rank 0's watchdog is connected
to all the others, and it alone writes to the log. Until it has a hang to record, a watchdog imports
only the standard library.
"""
