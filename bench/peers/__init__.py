"""What we are measured against, each written as its best user would write it."""
