"""Who was scanned: tables of people, the scans that belong to them, and their age and sex."""
