"""The full-screen app. `app.watch` is the way in, and `watched_run` follows a run for every screen."""
