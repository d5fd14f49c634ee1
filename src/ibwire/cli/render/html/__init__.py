"""Reports as self-contained HTML pages: one file each, which makes no network request."""
