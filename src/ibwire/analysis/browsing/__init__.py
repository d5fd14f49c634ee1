"""What it takes to look around in a capture: any frame, filter or row of a table on demand, after one reading."""
