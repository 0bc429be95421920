"""Many cards: starting ranks, joining them, and sharding a model. The launcher's modules import no torch."""
