"""Running a program: its registers, its memory, and the turns that Python takes."""
