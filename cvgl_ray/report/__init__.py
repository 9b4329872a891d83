"""One self-contained HTML page about a run, or comparing several. `page.render` is the way in."""
