"""What turns a request into sequences (chat templates, media, validation), and the formats of a reply."""
