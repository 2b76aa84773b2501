"""Reading the files that users have, typed by the model that will score them."""
