"""Request and response bodies that other clients define."""
