"""Numbers, dates and booleans as spreadsheets write them, rewritten as JSON has them.

A cell such as 03/04/2026 or 1,234 has two meanings, so a column is read as a whole: one way of writing must explain
all of its cells. If two ways do, and they differ in a value, the file is refused.
"""
