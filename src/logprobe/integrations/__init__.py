"""For use inside other programs. Each imports its optional dependency itself."""
