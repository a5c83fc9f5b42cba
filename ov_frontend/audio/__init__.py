"""Speech transcription: audio decoding, the mel spectrogram, Whisper's token search and subtitle formats."""
