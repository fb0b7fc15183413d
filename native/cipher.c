/* kvtier/tiers/codec/cipher.py. The cryptography is that of hashlib's own OpenSSL, called by address. */
#include "native.h"

#include "cipher.h"

#define GET_TAG 0x10 /* EVP_CTRL_GCM_GET_TAG */
#define SET_TAG 0x11
#define SHA256_BLOCK_BYTES 64

typedef struct {
    uint64_t words[32]; /* OpenSSL's SHA256_CTX takes 14 */
} Sha256;

static struct {
    const void *(*aes_256_gcm)(void);
    void *(*create)(void);
    void (*destroy)(void *context);
    int (*control)(void *context, int command, int length, void *bytes);
    int (*start)(void *context, const void *kind, void *engine, const uint8_t *key, const uint8_t *nonce, int encrypts);
    int (*update)(void *context, void *to, int *written, const void *from, int length);
    int (*finish)(void *context, void *to, int *written);
    int (*sha256_start)(Sha256 *state);
    int (*sha256_update)(Sha256 *state, const void *bytes, size_t length);
    int (*sha256_finish)(uint8_t *digest, Sha256 *state);
} openssl;

struct Cipher {
    void *context;
    Sha256 inner, outer; /* HMAC's two hashes, after the padded secret */
    bool encrypts, is_sound;
};

FUNCTION(use_aes) {
    uintptr_t at[10];
    ARGUMENTS("kkkkkkkkkk", &at[0], &at[1], &at[2], &at[3], &at[4], &at[5], &at[6], &at[7], &at[8], &at[9]);
    _Static_assert(sizeof at == sizeof openssl, "an address for each function");
    memcpy(&openssl, at, sizeof at);
    Py_RETURN_NONE;
}

static void start_hmac(Sha256 *state, const uint8_t *secret, uint8_t pad) {
    uint8_t block[SHA256_BLOCK_BYTES];
    for (size_t i = 0; i < sizeof block; i++) block[i] = pad ^ (i < SECRET_BYTES ? secret[i] : 0);
    openssl.sha256_start(state);
    openssl.sha256_update(state, block, sizeof block);
    explicit_bzero(block, sizeof block);
}

Cipher *open_cipher(const uint8_t *secret, bool encrypts) {
    if (!openssl.create) return (Cipher *)refuse("AES is missing");
    Cipher *cipher = PyMem_Calloc(1, sizeof *cipher);
    if (!cipher || !(cipher->context = openssl.create())) return close_cipher(cipher), (Cipher *)PyErr_NoMemory();
    if (openssl.start(cipher->context, openssl.aes_256_gcm(), NULL, NULL, NULL, encrypts) != 1)
        return close_cipher(cipher), (Cipher *)refuse("OpenSSL has no AES-256-GCM");
    cipher->encrypts = encrypts;
    start_hmac(&cipher->inner, secret, 0x36);
    start_hmac(&cipher->outer, secret, 0x5c);
    return cipher;
}

void close_cipher(Cipher *cipher) {
    if (!cipher) return;
    openssl.destroy(cipher->context);
    explicit_bzero(cipher, sizeof *cipher);
    PyMem_Free(cipher);
}

void begin_block(Cipher *cipher, const uint8_t *name, const uint8_t *seal) {
    uint8_t key[SECRET_BYTES];
    Sha256 state = cipher->inner;
    openssl.sha256_update(&state, name, NAME_BYTES);
    openssl.sha256_finish(key, &state);
    state = cipher->outer;
    openssl.sha256_update(&state, key, sizeof key);
    openssl.sha256_finish(key, &state);
    cipher->is_sound = openssl.start(cipher->context, NULL, NULL, key, seal, cipher->encrypts) == 1;
    explicit_bzero(key, sizeof key);
    explicit_bzero(&state, sizeof state);
}

void apply_cipher(Cipher *cipher, void *to, const void *from, size_t length) {
    int written = 0;
    cipher->is_sound &= openssl.update(cipher->context, to, &written, from, length) == 1 && (size_t)written == length;
}

bool end_block(Cipher *cipher, uint8_t *seal) {
    uint8_t *tag = seal + NONCE_BYTES, rest[TAG_BYTES];
    int written;
    return cipher->is_sound && (cipher->encrypts || openssl.control(cipher->context, SET_TAG, TAG_BYTES, tag) == 1) &&
           openssl.finish(cipher->context, rest, &written) == 1 &&
           (!cipher->encrypts || openssl.control(cipher->context, GET_TAG, TAG_BYTES, tag) == 1);
}
