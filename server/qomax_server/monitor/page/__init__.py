"""The status page. The server renders all HTML and SVG, and a script only polls for updates."""
