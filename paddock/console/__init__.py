"""The web console: pages rendered on the server, with one small script to liven them."""
