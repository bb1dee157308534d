"""The browser view: ``tracker report`` writes it to a file and ``tracker ui`` serves it.

``overview``, ``details``, ``attachments`` and ``curves`` turn runs into plain data, whose shapes
``page/types.d.ts`` declares, and ``page/`` draws that.
"""
