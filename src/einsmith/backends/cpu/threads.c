/* The pool of threads behind team.h and pool.c. It declares what it needs of the system, so it
   builds where the C library's headers are absent. */

#include <stdint.h>

typedef struct { int64_t room[16]; } es_opaque;

#ifdef _WIN32
void *CreateThread(void *, uintptr_t, void *(*)(void *), void *, uint32_t, uint32_t *);
uint32_t WaitForSingleObject(void *, uint32_t), GetCurrentProcessId(void);
int CloseHandle(void *), SwitchToThread(void);
int SleepConditionVariableSRW(es_opaque *, es_opaque *, uint32_t, uint32_t);
void InitializeSRWLock(es_opaque *), InitializeConditionVariable(es_opaque *);
void AcquireSRWLockExclusive(es_opaque *), ReleaseSRWLockExclusive(es_opaque *);
void WakeAllConditionVariable(es_opaque *);
#define es_prepare(lock, bell) (InitializeSRWLock(lock), InitializeConditionVariable(bell))
#define es_spawn(thread, body, data) (!!(*(thread) = CreateThread(0, 0, body, data, 0, 0)))
#define es_join(thread) (WaitForSingleObject(thread, UINT32_MAX), CloseHandle(thread))
#define es_lock AcquireSRWLockExclusive
#define es_unlock ReleaseSRWLockExclusive
#define es_sleep(bell, lock) SleepConditionVariableSRW(bell, lock, UINT32_MAX, 0)
#define es_ring WakeAllConditionVariable
#define es_yield SwitchToThread
#define es_process GetCurrentProcessId
#else
int pthread_create(void **, const void *, void *(*)(void *), void *), pthread_join(void *, void **);
int pthread_mutex_init(es_opaque *, const void *), pthread_cond_init(es_opaque *, const void *);
int pthread_mutex_lock(es_opaque *), pthread_mutex_unlock(es_opaque *);
int pthread_cond_wait(es_opaque *, es_opaque *), pthread_cond_broadcast(es_opaque *);
int sched_yield(void), getpid(void);
#define es_prepare(lock, bell) (pthread_mutex_init(lock, 0), pthread_cond_init(bell, 0))
#define es_spawn(thread, body, data) (!pthread_create(thread, 0, body, data))
#define es_join(thread) pthread_join(thread, 0)
#define es_lock pthread_mutex_lock
#define es_unlock pthread_mutex_unlock
#define es_sleep pthread_cond_wait
#define es_ring pthread_cond_broadcast
#define es_yield sched_yield
#define es_process getpid
#endif

#ifdef __x86_64__
#define es_relax __builtin_ia32_pause
#else
#define es_relax() __asm__ volatile("yield")
#endif
#ifdef __clang__
#define es_swap(place, value) __c11_atomic_exchange(place, value, __ATOMIC_SEQ_CST)
#define es_swap_if(place, seen, value) \
  __c11_atomic_compare_exchange_weak(place, seen, value, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#else
#define es_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
#define es_swap_if(place, seen, value) \
  __atomic_compare_exchange_n(place, seen, value, 1, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#endif

/* An idle helper pauses so often, then lets other threads run so often, and then sleeps. */
enum { ES_MOST_HELPERS = 1024, ES_PAUSES = 1000, ES_YIELDS = 8000 };

static struct {
  _Atomic uint32_t holder; /* the process's id while a caller has the pool, so a fork frees it */
  uint32_t owner;          /* the process that the helpers live in */
  _Atomic int seats, unfinished, leaving, sleepers;
  _Atomic uint32_t errands;
  void (*work)(void *), *data, (*_Atomic errand)(int);
  es_opaque lock, bell;
  int helpers;
  void *threads[ES_MOST_HELPERS];
} es_pool;

static int es_is_idle(uint32_t errands) {
  return es_pool.errands == errands && !es_pool.seats && !es_pool.leaving;
}

static void *es_help(void *number) {
  for (uint32_t errands = 0; !es_pool.leaving;) {
    /* The next kernel often comes sooner than a sleeper would wake. */
    for (int spin = 0; spin < ES_PAUSES + ES_YIELDS && es_is_idle(errands); spin++) {
      if (spin < ES_PAUSES) es_relax();
      else es_yield();
    }
    int seats = es_pool.seats;
    if (es_pool.errands != errands) {
      errands = es_pool.errands;
      es_pool.errand((int)(intptr_t)number);
    } else if (!seats) {
      es_lock(&es_pool.lock);
      es_pool.sleepers++;
      while (es_is_idle(errands)) es_sleep(&es_pool.bell, &es_pool.lock);
      es_pool.sleepers--;
      es_unlock(&es_pool.lock);
    } else if (es_swap_if(&es_pool.seats, &seats, seats - 1)) {
      es_pool.work(es_pool.data);
      es_pool.unfinished--;
    }
  }
  return 0;
}

static int es_hold_pool(void) {
  uint32_t process = es_process();
  if (es_swap(&es_pool.holder, process) == process) return 0;
  if (es_pool.owner != process) {
    es_pool.owner = process;
    es_pool.helpers = es_pool.seats = es_pool.leaving = es_pool.sleepers = 0;
    es_prepare(&es_pool.lock, &es_pool.bell);
  }
  return 1;
}

/* Gives how many of so many helpers there are. They are numbered from 1. */
static int es_hire(int wanted) {
  while (es_pool.helpers < wanted && es_pool.helpers < ES_MOST_HELPERS &&
         es_spawn(&es_pool.threads[es_pool.helpers], es_help, (char *)1 + es_pool.helpers))
    es_pool.helpers++;
  return es_pool.helpers < wanted ? es_pool.helpers : wanted;
}

static void es_wake_helpers(void) {
  if (!es_pool.sleepers) return;
  es_lock(&es_pool.lock);
  es_ring(&es_pool.bell);
  es_unlock(&es_pool.lock);
}

/* Has each helper call `errand` with its number, whenever it gets to. Nobody waits for that. */
static inline void es_send(void (*errand)(int)) {
  if (es_pool.errand != errand) es_pool.errand = errand;
  es_pool.errands++;
  es_wake_helpers();
}

/* Any one call of `work` can do all that is left, so a busy pool or a late helper loses nothing. */
static void es_share_here(int threads, void (*work)(void *), void *data) {
  if (!es_hold_pool()) return work(data);
  es_hire(threads - 1);
  es_pool.work = work, es_pool.data = data;
  es_pool.unfinished = threads - 1;
  es_pool.seats = threads - 1;
  es_wake_helpers();
  work(data);
  es_pool.unfinished -= es_swap(&es_pool.seats, 0);
  for (uint64_t spin = 0; es_pool.unfinished; spin++)
    if (spin < ES_PAUSES) es_relax();
    else es_yield();
  es_pool.holder = 0;
}

/* A loader may point this at another library's pool, so that a process has only one. */
void (*es_share)(int, void (*)(void *), void *) = es_share_here;

static void es_end_helpers(void) {
  es_pool.leaving = 1;
  es_wake_helpers();
  for (int i = 0; i < es_pool.helpers; i++) es_join(es_pool.threads[i]);
  es_pool.helpers = 0;
  es_pool.leaving = 0;
}

/* Ends the helpers, so that the library can be unloaded. A later kernel starts them again. */
void es_dismiss(void) {
  if (!es_hold_pool()) return;
  es_end_helpers();
  es_pool.holder = 0;
}
