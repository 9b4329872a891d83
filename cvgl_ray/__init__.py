"""Cross-view geo-localization on Ray."""
