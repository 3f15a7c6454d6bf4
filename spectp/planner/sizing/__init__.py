"""Will it fit? A rank's memory and traffic under each layout, from runs on meta tensors."""
