"""The process beside each rank that notices a hang, and keeps what a dying rank has printed."""
