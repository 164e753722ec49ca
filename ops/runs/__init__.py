"""Operations that create and modify runs by appending to the log. No module in this package prints."""
