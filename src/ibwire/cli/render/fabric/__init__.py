"""A fabric as text, JSON, pictures and the formats of infiniband-diags."""
