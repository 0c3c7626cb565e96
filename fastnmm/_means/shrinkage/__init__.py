"""Linear and James–Stein shrinkage, with their SURE and their exact risk."""
