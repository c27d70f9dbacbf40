"""FedMed-ATL: what one site trains, and on what."""
