"""Model folders: what they must hold, how to fetch them, and how to tell that they are whole."""
