"""From a study's settings to arms that are ready to train."""
