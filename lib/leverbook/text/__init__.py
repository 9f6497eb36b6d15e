"""Small text formats that several packages read: durations, host lists, sheets, templates."""
