"""The browser view: ``tracker report`` writes it to a file and ``tracker ui`` serves it.

``overview``, ``details`` and ``curves`` turn runs into plain data, and ``page/`` draws that.
"""
