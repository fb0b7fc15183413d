/* AES-256-GCM for the blocks of one batch, one after the other. The functions after `open_cipher` need no GIL. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NAME_BYTES 16
#define SECRET_BYTES 32
#define NONCE_BYTES 12
#define TAG_BYTES 16
#define SEAL_BYTES (NONCE_BYTES + TAG_BYTES)

typedef struct Cipher Cipher;

/* Returns NULL with an exception set. */
Cipher *open_cipher(const uint8_t *secret, bool encrypts);
void close_cipher(Cipher *cipher);

void begin_block(Cipher *cipher, const uint8_t *name, const uint8_t *seal);
void apply_cipher(Cipher *cipher, void *to, const void *from, size_t length);
/* Writes the seal's tag, or checks it. Returns false if the block is not authentic, or if OpenSSL has failed. */
bool end_block(Cipher *cipher, uint8_t *seal);
