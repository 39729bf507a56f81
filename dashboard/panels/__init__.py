"""The parts of pages. Those at this level are shared by several."""
