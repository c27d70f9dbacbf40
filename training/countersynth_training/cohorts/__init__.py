"""From a folder of scans and a table of people to a cache that training streams from."""
