"""From a selection to the indices that attention takes."""
