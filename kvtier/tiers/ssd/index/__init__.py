"""What this process knows of a store's blocks, and reading that from the segments' index pages."""
