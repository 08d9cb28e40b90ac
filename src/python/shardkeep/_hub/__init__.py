"""Models as the folders of Hugging Face have them."""
