"""Where each sender's time went, and the findings about its pace: slow flows, stalls, ECN and incast."""
